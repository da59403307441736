"""Each link in the manual leads to a file, and to a heading if it names one."""

import re
from urllib.parse import urlsplit

import pytest
from conftest import ROOT
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

pytestmark = pytest.mark.host
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def nodes(page, *kinds):
    tree = SyntaxTreeNode(MarkdownIt().parse(page.read_text("utf-8")))
    return [it for it in tree.walk() if it.type in kinds]


def anchors(page):
    """As GitHub makes them."""
    titles = (it.children[0].content.lower() for it in nodes(page, "heading"))
    return {re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links_resolve(page):
    for node in nodes(page, "link", "image"):
        link = urlsplit(node.attrs.get("href") or node.attrs["src"])
        if link.scheme:
            continue
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(target), link.geturl()
