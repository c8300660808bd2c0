"""The manual's examples work, and its generated pages are current."""

import os
import re
import shutil

import pytest
import yaml

from deployer.spec.document import parse_yaml
from deployer.spec.inventory import Inventory
from scripts.reference import pages
from tests.lab import MQDEPLOY, ROOT, sh
from tests.unit.support import project

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page, text) for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize(("page", "text"), EXAMPLES, ids=[page.stem for page, _ in EXAMPLES])
def test_every_yaml_example_is_valid(page, text, tmp_path):
    keys = yaml.safe_load(text)
    if "hosts" in keys:
        assert Inventory.model_validate(parse_yaml(text, page).data).hosts
        return
    shutil.copy(ROOT / "inventories/vagrant/hosts.yaml", tmp_path)
    (tmp_path / "hosts.ini").write_text("[brokers]\nmq[1:3]\n[edge]\nmq[1:2]\n")
    (tmp_path / "west.yaml").write_text("name: west\nvhosts: {shop: }")
    assert project(text if "name" in keys else f"name: example\n{text}", tmp_path).name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = [target for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current():
    assert [path.name for path, text in pages() if path.read_text() != text] == [], "run `make docs`"


def test_the_workflows_pass_actionlint():
    assert sh("actionlint", ROOT / "examples/github-actions.yml", ROOT / ".github/workflows/example.yml").said == ""


def test_the_shell_completes_commands_and_scenarios():
    def complete(words):
        variables = {"_MQDEPLOY_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return sh(MQDEPLOY, env=os.environ | variables).stdout.replace("plain,", "").split()

    assert complete("mqdeploy dr") == ["drain", "drill"]
    assert complete("mqdeploy drill --scenario bl") == ["blackout"]


@pytest.mark.long
def test_the_vagrantfile_is_valid_and_matches_its_inventory(tmp_path):
    shutil.copy(ROOT / "Vagrantfile", tmp_path)
    variables = os.environ | {"VAGRANT_HOME": str(tmp_path / "home"), "VAGRANT_CHECKPOINT_DISABLE": "1"}
    assert (
        "validated successfully" in sh("vagrant", "validate", "--ignore-provider", cwd=tmp_path, env=variables).stdout
    )
    hosts = yaml.safe_load((ROOT / "inventories/vagrant/hosts.yaml").read_text())["hosts"]
    assert {name: host["address"] for name, host in hosts.items()} == {
        f"mq{n}": f"192.168.56.{10 + n}" for n in (1, 2, 3)
    }
