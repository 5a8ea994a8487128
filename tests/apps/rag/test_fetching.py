import hashlib
import json

from benchmarks.rag_documents import fetch
from tests.apps.rag.stand_ins import endpoint


def test_only_the_labelled_version_of_a_document_is_kept(tmp_path):
    digest = hashlib.sha256(b'"text"').hexdigest()
    replies = {"/v1/same": (200, "text"), "/v1/changed": (200, "other"), "/v1/gone": (404, "")}
    with endpoint(lambda path, body: replies[path]) as (url, _):
        listed = [{"file": name, "source": f"{url}/{name}", "sha256": digest} for name in ("same", "changed", "gone")]
        (tmp_path / "questions.json").write_text(json.dumps({"documents": listed}))
        changed, gone = fetch(tmp_path / "questions.json", tmp_path / "docs")
    assert "not the version" in changed
    assert "404" in gone
    assert [file.name for file in (tmp_path / "docs").iterdir()] == ["same"]
