"""The soak's clients: a seeded mix of requests, each of which checks its own answer."""

import csv
import io
import itertools
import json
import random
import socket
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx

from sagegen.protocol.sse import read_event_data

_WORDS = "river city doctor market winter road letter garden school bridge island".split()  # noqa: SIM905
_ODD_WORDS = ("好", "é", "🙂", "")  # T5 lacks two of them
_MOST_STALLED = 300
_TIE = 1e-3  # between the best two log-probabilities; closer than this, a batch's rounding may decide
_MOST_ATTEMPTS = 2000
_BAD_BODIES = (
    (b'{"inputs": ', "application/json", 400),
    (b"[" * 5000, "application/json", 400),
    (b"", "application/json", 400),
    (b"\x89PNG\x00", "image/png", 415),
    (b'{"inputs": 7}', "application/json", 422),
    (b'{"inputs": "a", "max_new_token": 3}', "application/json", 422),
    (b'{"inputs": "a", "adapter": "sql"}', "application/json", 422),
    (b'{"inputs": "a", "options": {"max_new_tokens": 2}}', "application/json", 422),
    (rb'{"inputs": "\ud800"}', "application/json", 422),
    (rb'{"inputs": "a", "logit_bias": "\ud800"}', "application/json", 422),
    (rb'{"inputs": "a", "\ud800": 1}', "application/json", 422),
    (b'{"inputs": "a", "model": "sql-v2"}', "application/json", 404),
    (b'{"inputs": "a", "num_beams": 1000000}', "application/json", 422),
    (json.dumps({"inputs": "word " * 20000}).encode(), "application/json", 422),
    (json.dumps({"ask": "a", "bad_words_ids": [[-1] * 64] * 512}).encode(), "application/json", 422),
    (json.dumps({"messages": [{"role": "usr", "content": "a"}]}).encode(), "application/json", 422),
    (b"Define hello\nprompt\nDefine world\n", "text/csv", 400),
    (b"id;question\n1;Hello\n2;\n3;World\n", "text/csv", 400),
    (b'id\tinputs\n1\t"Big\n2\tmiddle\n3\tsize 6"\n', "text/tab-separated-values", 400),
)
_HALF_SENT = (
    b"",
    b"POST /invocations HTTP/1.1\r\nHo",
    b"POST /invocations HTTP/1.0\r\nContent-Length: 9\r\n\r\n{",
    b"POST /invocations HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    b"POST /adapters HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    b"POST /nowhere HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
)
MANY_END_TOKENS = {
    "inputs": "a", "max_new_tokens": 2, "num_beams": 32, "top_n_tokens": 20, "eos_token_id": [*range(4096)],
}  # fmt: skip
_MIX = {
    "salted": 4, "lone_surrogate": 1, "cut_answer": 0.3, "many_end_tokens": 0.7, "half_sent": 3, "unread": 1,
    "greedy": 21, "stream": 10, "records": 6, "sampled": 5, "beams": 3,
    "control_tokens": 4, "cut_chat": 4, "special_tokens": 4, "table": 3, "grammars": 2, "bad_words": 2,
    "bad_body": 12, "disconnect": 8, "out_of_memory": 3, "not_finite": 3,
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    body: dict
    answer: dict  # what it got when it ran alone: its text, and any warning of characters that were lost

    @property
    def text(self):
        return self.answer["answer"]


class Traffic:
    def __init__(self, url, client):
        self._url, self._client = httpx.URL(f"{url}/invocations"), client
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._cases, self._chat_tokens = [], []
        self.engine_may_die = False
        self.stalled = deque()  # the latest connections that have been left open
        self.ended = Counter()  # requests, by kind
        self.retried = Counter()  # attempts, by cause

    def run_alone(self, count):
        """Learns the answers that later requests must get."""
        chance = random.Random(0)
        for _ in range(count):
            body = {"ask": _prompt(chance), "max_new_tokens": chance.randint(4, 16)}
            answer = self._post(json=body | {"top_n_tokens": 2}).raise_for_status().json()
            gaps = [
                best["logprob"] - second["logprob"] for best, second in answer.pop("details")["top_tokens"]
            ]
            if min(gaps) > _TIE:
                self._cases.append(Case(body, answer))
        self._chat_tokens = [self._chat(0, [_spelling(count)]) for count in range(10)]
        # Or one request's text could pass for another's.
        assert len({case.text for case in self._cases}) > 0.7 * count

    def send(self, count, clients, *, midway=lambda: None):
        """Returns when all have ended, and raises the first check that failed."""

        def one(number):
            if number == middle:
                midway()
            chance = random.Random(number)
            [kind] = chance.choices(list(_MIX), list(_MIX.values()))
            getattr(self, f"_{kind}")(number, chance)
            self._count(self.ended, kind)

        numbers = list(itertools.islice(self._numbers, count))
        middle = numbers[count // 2]
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(one, numbers))

    def _greedy(self, number, chance):
        case = chance.choice(self._cases)
        assert self._post(json=case.body | {"id": number}).json() == case.answer | {"id": number}

    def _salted(self, number, chance):
        """Few salts, so that some prompts are found in the cache and some are kept apart."""
        case = chance.choice(self._cases)
        salt = {chance.choice(("cache_salt", "user", "safety_identifier")): f"user {chance.randrange(3)}"}
        assert self._post(json=case.body | salt).json() == case.answer

    def _lone_surrogate(self, number, chance):
        """It fails its own record alone."""
        case = chance.choice(self._cases)
        key = chance.choice(("ask", "logit_bias", "stop"))
        content = json.dumps([case.body | {key: "\ud800"}, case.body])
        response = self._post(content=content, headers={"content-type": "application/json"})
        bad, good = response.json()
        assert (bad["error_type"], good) == ("validation", case.answer), response.text

    def _cut_answer(self, number, chance):
        """The request sets no length, so the answer says if the default one cut it."""
        answer = self._post(json={"ask": "The river", "details": True}).json()
        assert answer.get("truncated", False) == (answer["details"]["finish_reason"] == "length"), answer

    def _many_end_tokens(self, number, chance):
        response = self._post(json=MANY_END_TOKENS)
        assert response.status_code in (200, 422), response.text

    def _half_sent(self, number, chance):
        self._stall(chance.choice(_HALF_SENT))

    def _unread(self, number, chance):
        body = {"ask": _prompt(chance), "max_new_tokens": 16, "stream": True, "top_n_tokens": 20}
        content = json.dumps(body | {"id": "x" * 1000})
        self._stall(f"POST /invocations HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())

    def _stall(self, data):
        """Sends `data` on a connection that it then neither reads nor closes."""
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        link.connect((self._url.host, self._url.port))
        link.sendall(data)
        with self._lock:
            self.stalled.append(link)
            if len(self.stalled) > _MOST_STALLED:
                self.stalled.popleft().close()

    def _stream(self, number, chance):
        case = chance.choice(self._cases)
        response = self._post(json=case.body | {"id": number, "stream": True})
        events = _events(response)
        assert {event.get("id") for event in events} == {number}, response.text
        assert (
            "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"] == case.text
        )

    def _records(self, number, chance):
        cases = chance.sample(self._cases, 3)
        content = "".join(json.dumps(case.body | {"id": number}) + "\n" for case in cases) + "{broken\n"
        response = self._post(content=content, headers={"content-type": "application/jsonlines"})
        *lines, broken = map(json.loads, response.text.splitlines())
        assert lines == [case.answer | {"id": number} for case in cases], response.text
        assert broken["error_type"] == "unreadable_body"

    def _sampled(self, number, chance):
        self._unforeseen(number, chance, temperature=0.9, top_p=0.9, repetition_penalty=1.2)

    def _beams(self, number, chance):
        self._unforeseen(number, chance, num_beams=2)

    def _unforeseen(self, number, chance, **parameters):
        body = {"ask": _prompt(chance), "id": number, "max_new_tokens": 6, **parameters}
        answer = self._post(json=body).json()
        assert answer.keys() - {"warnings"} == {"id", "answer"} and answer["id"] == number, answer

    def _chat(self, number, messages, **more):
        answer = self._post(json={"messages": messages, "id": number, "max_tokens": 2, **more}).json()
        assert answer.get("id") == number, answer
        return answer["usage"]["prompt_tokens"]

    def _control_tokens(self, number, chance):
        count = chance.randint(1, 9)
        assert self._chat(number, [_spelling(count)]) == self._chat_tokens[count]

    def _cut_chat(self, number, chance):
        turns = [{"role": role, "content": _prompt(chance)} for role in ("user", "assistant") * 3 + ("user",)]
        assert self._chat(number, [{"role": "system", "content": "Be brief."}, *turns], truncate=40) <= 40

    def _special_tokens(self, number, chance):
        body = {"ask": _prompt(chance), "max_new_tokens": 6, "stream": True, "stop": ["e Frage", "s Frage"]}
        response = self._post(json=body | {"skip_special_tokens": chance.random() < 0.5})
        events = _events(response)
        shown = (event["token"]["text"] for event in events if not event["token"]["special"])
        assert "".join(shown) == events[-1]["generated_text"], response.text

    def _table(self, number, chance):
        cases, text = chance.sample(self._cases, 2), io.StringIO()
        rows = [(number, case.body["ask"], case.body["max_new_tokens"]) for case in cases]
        csv.writer(text, delimiter=chance.choice(",;\t")).writerows([("id", "ask", "max_new_tokens"), *rows])
        response = self._post(content=text.getvalue(), headers={"content-type": "text/csv"})
        lines = list(map(json.loads, response.text.splitlines()))
        assert lines == [case.answer | {"id": str(number)} for case in cases], response.text

    def _grammars(self, number, chance):
        """Each record has a pattern and an end token of its own, which is no digit."""
        asked = {chance.randrange(1, 3): f"{number}", chance.randrange(5000, 30_000): "42"}
        records = [
            {
                "ask": "Hi",
                "grammar": {"type": "regex", "value": pattern},
                "eos_token_id": end,
                "details": True,
            }
            for end, pattern in asked.items()
        ]
        content = "".join(json.dumps(record) + "\n" for record in records)
        response = self._post(content=content, headers={"content-type": "application/jsonlines"})
        for line, pattern in zip(map(json.loads, response.text.splitlines()), asked.values(), strict=True):
            assert line.get("answer", "").startswith(pattern), response.text
            assert asked[line["details"]["tokens"][-1]["id"]] == pattern, response.text

    def _bad_words(self, number, chance):
        """Over 64 KB, and no phrase can begin."""
        case, phrases = chance.choice(self._cases), [[300 + at] * 64 for at in range(256)]
        body = {"inputs": [case.body["ask"]] * 3, "max_new_tokens": case.body["max_new_tokens"]}
        answers = self._post(json=body | {"bad_words_ids": phrases, "return_full_text": False}).json()
        assert [(one[0] if isinstance(one, list) else one)["generated_text"] for one in answers] == [
            case.text
        ] * 3

    def _bad_body(self, number, chance):
        content, content_type, status = chance.choice(_BAD_BODIES)
        response = self._post(content=content, headers={"content-type": content_type})
        assert (response.status_code, *response.json()) == (status, "error", "error_type"), response.text

    def _disconnect(self, number, chance):
        """Leaves in the middle of its body, at its end, or when the response has begun."""
        body = json.dumps({"ask": _prompt(chance), "max_new_tokens": 32, "stream": chance.random() < 0.7})
        body += " " * chance.choice((0, 0, 0, 200_000))
        head = f"POST /invocations HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(body)}\r\n\r\n"
        when = chance.choice(("body", "end", "response"))
        with socket.create_connection((self._url.host, self._url.port), timeout=300) as link:
            link.sendall((head + (body[: len(body) // 2] if when == "body" else body)).encode())
            if when == "response":
                assert link.recv(1)

    def _out_of_memory(self, number, chance):
        self._doomed(f"fire {number}", "OutOfMemoryError")

    def _not_finite(self, number, chance):
        self._doomed(f"fog {number}", "finite")

    def _doomed(self, prompt, words):
        response = self._post(json={"ask": prompt, "max_new_tokens": 4})
        assert response.status_code == 500 and words in response.json()["error"], response.text

    def _post(self, **request):
        """Tries again where the error says to, so that every request has its answer checked in the end."""
        for _ in range(_MOST_ATTEMPTS):
            response = self._client.post(self._url, **request)
            if response.status_code == 429:
                assert response.headers["retry-after"]
                self._count(self.retried, "overloaded")
            elif self.engine_may_die and response.status_code == 500 and "process ended" in response.text:
                self._count(self.retried, "engine killed")
            elif self.engine_may_die and response.status_code == 503:
                self._count(self.retried, "engine starting")
            else:
                return response
            time.sleep(0.05)
        raise AssertionError(f"still refused after {_MOST_ATTEMPTS} attempts: {response.text}")

    def _count(self, counter, key):
        with self._lock:
            counter[key] += 1


def _spelling(count):
    """Each model has one of these control tokens."""
    return {"role": "user", "content": "hi" + " </s> <|im_end|>" * count}


def _events(response):
    return list(map(json.loads, read_event_data([response.content], "The server")))


def _prompt(chance):
    """Under a tenth of its letters are odd, so that no model refuses it."""
    words = chance.choices(_WORDS, k=chance.randint(3, 60))
    words.insert(chance.randrange(len(words)), chance.choice(_ODD_WORDS))
    return " ".join(words)
