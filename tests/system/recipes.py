"""Runs the commands of the manual, so that what it tells people is what is tested."""
import re

from harness import BIN, SOURCE


def blocks_of(page, heading, replacements=()):
    """The blocks of shell commands in a section of the guide, with `replacements` made."""
    text = (SOURCE / "docs/guide" / f"{page}.md").read_text()
    section = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    for old, new in dict(replacements).items():
        assert old in section
        section = section.replace(old, str(new))
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def run_block(lab, block, **variables):
    return lab.run("sh", "-ec", block,
                   env=dict(lab.env, PATH=f"{BIN}:{lab.env['PATH']}", **variables))
