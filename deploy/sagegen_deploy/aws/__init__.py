"""Everything that talks to AWS, with boto3 alone. `api.py` is the way in.

A deployment is decided once, and then carried out:

    options          arguments.py                  what the user typed
    choices          choices.py                    the same, with what the endpoint has, and the defaults
    spec             decide.py, endpoint/decide.py one container, its bundle and its hardware
    calls            endpoint/deployment_plan.py   what AWS lacks of that spec
    run              endpoint/create_or_update.py  the calls, the test requests, and any rollback

An endpoint is called in `runtime/invoke.py`.
"""
