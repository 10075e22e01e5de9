"""Results as JUnit XML, with a suite for each operator."""

from xml.etree import ElementTree

from seamops._kit.cases.names import printable
from seamops._kit.reports.results import Results

_TAGS = {"skip": "skipped", "wrong": "failure", "error": "error", "crash": "error", "hang": "error"}


def render(results: Results) -> str:
    root = ElementTree.Element("testsuites", name="seamops")
    for operator, group in results.by_operator().items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(operator))
        for result in group:
            case = ElementTree.SubElement(
                suite,
                "testcase",
                classname=printable(operator),
                name=printable(f"{result.id} {result.label}".strip()),
            )
            if result.status in _TAGS:
                detail = ElementTree.SubElement(
                    case,
                    _TAGS[result.status],
                    type=result.status,
                    message=printable(result.message),
                )
                detail.text = printable("\n".join(filter(None, (result.shrunk, result.repeat))))
    if results.problem:
        case = ElementTree.SubElement(
            ElementTree.SubElement(root, "testsuite", name="run"),
            "testcase",
            classname="run",
            name="finishes",
        )
        ElementTree.SubElement(case, "error", message=printable(results.problem))
    for element in (root, *root):
        for attribute, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(attribute, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
