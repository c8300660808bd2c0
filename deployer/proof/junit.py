"""JUnit reports, for CI."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from xml.etree import ElementTree


class Case(NamedTuple):
    name: str
    seconds: float
    passed: bool
    detail: str


def _legal(text: str) -> str:
    """XML can't hold most control characters, even escaped."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)


def junit(suite: str, cases: Iterable[Case]) -> bytes:
    cases = list(cases)
    counts = {"tests": str(len(cases)), "failures": str(sum(not case.passed for case in cases))}
    root = ElementTree.Element("testsuites", counts)
    parent = ElementTree.SubElement(root, "testsuite", counts, name=suite, errors="0")
    for case in cases:
        test = ElementTree.SubElement(
            parent, "testcase", classname=suite, name=_legal(case.name), time=f"{case.seconds:.3f}"
        )
        if case.passed:
            ElementTree.SubElement(test, "system-out").text = _legal(case.detail)
        else:
            ElementTree.SubElement(test, "failure", message=_legal(case.detail))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document
