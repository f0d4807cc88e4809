"""Gives the site the repository's own layout, so that one relative link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PATTERNS = ("*.md", "LICENSE", "docs/*", "examples/*.py", "results/*.md", "results/plots/*")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
    place = str(ROOT), config.site_dir, config.use_directory_urls
    return Files([*of_theme, *(File(str(path), *place) for path in paths)])
