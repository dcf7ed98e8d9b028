"""All that only a SageMaker toolkit needs. sagegen's own hosts never import it.

- `worker.py` is the host that the hooks see in a toolkit's worker, with the toolkits' quirks.
- `shared_engine/` lets all workers use one engine.
- `gate.py` keeps SageMaker's port closed until the workers have loaded the model.
"""
