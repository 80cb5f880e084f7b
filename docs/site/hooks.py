"""Brings the files outside docs/ into the site, so that each link works both there and on GitHub."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
# Code is matched too, so that what only looks like a link within it is left alone.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^)#\s]+)", re.M | re.S)
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"  # an example that uses a word would rank above its guide
PRIVATE_TYPE = re.compile(r'(?<=</b>)\s*\(<code>(?:(?!</code>).)*title="batchline[\w.]*\._.*?</code>(?:(, )|\))')


def on_files(files, config):
    """Add the root's pages, and a listing of each other file that a page links to, such as an example."""
    pages = {f"docs/{file.src_uri}": file for file in files.documentation_pages()}
    pages |= {name: File.generated(config, uri, content=(ROOT / name).read_text()) for name, uri in ROOT_PAGES.items()}
    listed = set()

    def relink(found, folder):
        if not found["path"]:
            return found[0]
        target = posixpath.normpath(posixpath.join(folder, found["path"]))
        if target.startswith("docs/"):
            return "](" + target.removeprefix("docs/")
        if target in ROOT_PAGES:
            return "](" + ROOT_PAGES[target]
        if (ROOT / target).is_file():  # a link to anything else stays broken, and is reported
            listed.add(target)
        return f"](files/{target}.md"

    for name, page in pages.items():
        folder = posixpath.dirname(name)
        page.content_string = CODE_OR_LINK.sub(lambda found, folder=folder: relink(found, folder), page.content_string)
        if name in ROOT_PAGES:
            files.append(page)
    for name in sorted(listed):
        language = "python" if name.endswith(".py") else "text"
        listing = f"{NOT_SEARCHED}# {name}\n\n````{language}\n{(ROOT / name).read_text()}````\n"
        files.append(File.generated(config, f"files/{name}.md", content=listing))


def on_post_page(output, page, config):
    """Leave out a parameter's type if it is a private alias, such as `Spec`, which a reader cannot look up."""
    return PRIVATE_TYPE.sub(lambda found: " (" if found[1] else "", output)
