"""Reading the pictures in a report."""

import base64
import html
import re
from xml.etree import ElementTree


def pictures(page):
    """Each image's SVG, by its description."""
    found = re.findall(r'<img alt="([^"]*)"[^>]*base64,([^"]*)"', page)
    return {html.unescape(name): ElementTree.fromstring(base64.b64decode(data)) for name, data in found}


def titles(svg):
    return [each.text for each in svg.findall(".//{*}title")]


def report(hosts, magic, body="", **arguments):
    """The text and the HTML of a magic's report."""
    work = {"method": {"name": magic, "arguments": arguments, "body": body}}
    return tuple(hosts._session.run(work).body.values())
