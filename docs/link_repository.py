"""A MkDocs hook. Pages link to files outside `docs/`, such as examples, so the site gets those."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")
COPY = r"repository/{}.txt"  # or a browser would download it


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = [page.content_string for page in files.documentation_pages()]
    for name in {name for text in pages for name in LINK.findall(text)}:
        if (ROOT / name).is_file():  # MkDocs reports the other links as broken
            files.append(File.generated(config, COPY.format(name), abs_src_path=str(ROOT / name)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return LINK.sub(lambda link: f"]({COPY.format(link[1])})", markdown)
