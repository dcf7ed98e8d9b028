"""Everything that talks to AWS, with boto3 alone. `api.py` is the way in.

An endpoint is created or updated in `endpoint/create_or_update.py`, and called in `endpoint/invoke.py`.
Imports go one way: endpoint | batch -> model -> sizing -> arguments -> client.
"""
