"""MLflow's server as `rlperf ui` runs it: a browser that has not chosen starts in "Model training".

MLflow keeps that choice in the browser, where it starts as "GenAI". An address can override it, but
the links to runs drop that, and an experiment's kind does not change it.
"""

from typing import Any

_CHOOSE = b"""<script>localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"'</script>"""


def create_app() -> Any:
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    @pages.after_request
    def choose(response: Any) -> Any:
        from flask import request

        if request.path == "/" and response.status_code == 200:
            response.direct_passthrough = False
            response.set_data(response.get_data().replace(b"<head>", b"<head>" + _CHOOSE, 1))
        return response

    return app
