"""MLflow's server as `rlperf ui` runs it: a browser that has not chosen starts in "Model training".

MLflow keeps that choice in the browser, where it starts as "GenAI". An address can override it, but
the links to runs drop that, and an experiment's kind does not change it.
"""

from typing import Any

_CHOOSE = b"""<script>localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"'</script>"""


def create_app() -> Any:
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    name, _ = pages.url_map.bind("").match("/")
    plain = pages.view_functions[name]

    def first_page() -> Any:
        page = pages.make_response(plain())  # type: ignore[arg-type]
        page.direct_passthrough = False
        page.set_data(page.get_data().replace(b"<head>", b"<head>" + _CHOOSE, 1))
        return page

    pages.view_functions[name] = first_page
    return app
