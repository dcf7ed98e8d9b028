"""Sequences in mid-generation, with no engine around them."""

from sagegen.engine.sequence import GenerationOptions, Request


def sequences_of(tokens, generated, count=1, **options):
    """The sequences of one request. The last `generated` of their tokens are new."""
    request = Request(0, tokens, GenerationOptions(**{"max_new_tokens": 99, **options}), None, None)
    request.sequences[0].num_generated = generated
    request.sequences += [request.sequences[0].branch() for _ in range(1, count)]
    return request.sequences
