import subprocess
import sys

import pytest


@pytest.mark.slow
def test_transcripts_stay_text_in_the_page(servers, browser, tmp_path):
    answer = "</pre></details><script>document.title = 'ran'</script><img src=x> {{ 1 + 1 }} &amp;"
    servers.script = lambda body: answer
    options = ["--base-url", servers.upstream, "--only", "direct", "--rate", "1000", "--html", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-m", "everyflop", "audit", *options], check=True)
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    page.locator("summary").first.click()
    assert page.locator("details").first.locator("pre").last.inner_text() == answer
    assert (page.title(), page.locator("script, img").count()) == ("Audit of scripted", 0)
