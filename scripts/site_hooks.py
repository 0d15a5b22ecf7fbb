"""For mkdocs: puts the examples into the site, where the pages' links to them lead."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    for path in sorted((Path(__file__).parent / "examples").glob("*.py")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../scripts/examples/", "](examples/")
