"""How the answer to each shape of body is written, whole or as a stream of events."""
