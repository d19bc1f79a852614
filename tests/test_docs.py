import re
import shlex

import pytest

from docs.job_keys import page
from raytrain_jobs.cli.arguments import app
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "cluster/README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def test_the_key_reference_is_that_of_the_schema():
    assert (REPOSITORY / "docs/job-keys.md").read_text() == page(), "run `make docs`"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere_and_commands_parse(path):
    text = path.read_text()
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not heading or re.search(rf"(?im)^#+ {heading.replace('-', '.')}$", linked.read_text()), heading
    for line in re.findall(r"(?m)^raytrain-jobs (.*)", text.replace("\\\n", "")):
        app.parse_args(shlex.split(line, comments=True), exit_on_error=False, print_error=False)
