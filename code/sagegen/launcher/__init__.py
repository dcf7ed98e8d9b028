"""Starts a bundle in AWS's stock image, whose entry point `CreateModel` cannot change.

`site/sitecustomize.py` hands the process to `start.py`, which becomes sagegen's server, or else
`toolkit/gate.py` in front of the toolkit. They run before pip has, so each is a script that imports nothing
of sagegen.
"""
