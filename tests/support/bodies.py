"""Small bodies, and what they decode to."""

import json

BODY = {"inputs": "Un café", "parameters": {"max_new_tokens": 3}}
TEXT = json.dumps(BODY, ensure_ascii=False)
ROWS = [{"id": "1", "inputs": "Un café, merci"}, {"id": "2", "inputs": 'Two\nlines, one "quote"'}]
TABLE = 'id,inputs\n1,"Un café, merci"\n2,"Two\nlines, one ""quote"""\n'
SEMICOLONS = 'id;inputs\n1;Un café, merci\n2;"Two\nlines, one ""quote"""\n'
RECORDS = [{"id": 1, "inputs": "a"}, {"id": 2, "ask": "b"}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
