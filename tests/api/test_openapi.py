"""schemathesis drives every route from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_call_gives_a_500_or_an_answer_that_the_document_does_not_describe(serve, tmp_path):
    server = serve("--max-jobs=100000")
    # Held calls are cut short, since waiting for as long as the caller says is their job. Streams never end.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if case.path.endswith('quorum') and isinstance(case.body, dict):\n"
        "        given = case.body.get('timeout_s', 1)\n"
        "        if type(given) in (int, float) and 0 < given <= 3600:\n"
        "            case.body['timeout_s'] = 0\n"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--exclude-path-regex=stream$", "--seed=1", "--max-examples=25", "--generation-database=none"]
    command += ["--suppress-health-check=all", "--request-timeout=30"]
    env = {**server.env, "SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path), "NO_PROXY": "*"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert "Traceback" not in server.log()
    assert "called in" in server.log(), "no call got past validation"


def test_every_route_and_every_field_is_described(lighthouse):
    document = lighthouse.http.get("/openapi.json").json()
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert all(operation.get("description") for operation in operations)
    schemas = document["components"]["schemas"]
    fields = [(name, *field) for name, schema in schemas.items() for field in schema["properties"].items()]
    assert {"QuorumRequest", "QuorumResult", "JobStatus"} <= schemas.keys()
    assert [f"{name}.{field}" for name, field, schema in fields if "description" not in schema] == []
