"""Users' text stays text wherever it is written."""

import os
import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from deployer.cli.output import harmless
from deployer.converge.session import Session
from deployer.converge.status import credentials_of
from deployer.errors import BadInput
from deployer.hosts.local import LocalShell
from deployer.proof.drill import faults
from deployer.proof.drill.history import Event, History
from deployer.proof.drill.judge import judge
from deployer.proof.drill.result import DrillResult, Outcome
from deployer.secrets.passwords import hashed
from deployer.templating import compose_text
from tests.unit.support import wanted

TEXT = st.text(
    st.sampled_from(list("$#%@:/\\'\"`{}<>&;|* \n\r\t\x1b\x85\u2028aé☃"))
    | st.characters(exclude_categories=["Cs", "Cc", "Cn"]),
    min_size=1,
    max_size=12,
)


def valid(spec):
    try:
        return wanted(spec)
    except BadInput:
        assume(False)


def test_the_hash_is_rabbitmqs():
    assert hashed("test12", bytes.fromhex("908DC60A")) == "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR"


@given(TEXT)
def test_compose(text):
    read = yaml.safe_load(f"key: {compose_text(text)}")["key"]
    assert "$" not in read.replace("$$", "") and read.replace("$$", "$") == text


@given(TEXT)
def test_rabbitmq_conf(text):
    lines = valid({"rabbitmq": {"config": {"product.name": text}}}).services["rabbit-1"].files["rabbitmq.conf"]
    assert lines.decode().split("\n")[-2] in (f"product.name = '{text}'", f"product.name = {text}" * ("#" not in text))


@given(TEXT, TEXT)
def test_no_name_or_password_reaches_a_config_and_the_url_gives_them_back(name, password):
    it = valid({"users": {name: {"password": password, "permissions": {name: "all"}}}, "vhosts": {name: None}})
    assert it.services == wanted({}, it.layout.state).services
    session = Session(it.layout.project)
    session.state = it.layout.state
    url = urlsplit(credentials_of(session, name).amqp_url)
    assert [unquote(part) for part in (url.username, url.password, url.path[1:])] == [name, password, name]


@given(TEXT)
def test_shell(text):
    script = faults.kill(LocalShell(), text).inject
    assert LocalShell().run(["sh", "-c", f'docker() {{ printf %s "$2"; }}; {script}']).out == os.fsencode(text)


@given(TEXT)
def test_html_and_junit(text):
    def result(words):
        history = History(events=[Event(1, "fault", words)], doubts=[words], end=2)
        return DrillResult("demo", [Outcome("kill-leader", judge(history), history)])

    def tags(page):
        found, parser = [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes: found.append((tag, attributes))
        parser.feed(page.decode())
        return found

    assert tags(result(f"<b>{text}").as_html()) == tags(result("plain").as_html())
    assert ElementTree.fromstring(result(text).as_junit()).find("*/testcase/failure") is not None


@given(st.text())
def test_terminal(text):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", harmless(text))
