"""Finds the pages of the manual, and the commands and scripts in them."""

import re
import shlex

from tests.support.clm_job import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RECIPES = sorted(ROOT.glob("recipes/*.yaml"))
LAUNCHERS = ("deepspeed", "torchrun", "accelerate", "srun")

_BLOCK = re.compile(r"^( *<!-- not run\b[^\n]*-->\s*?)?^( *)```(\w*)\n(.*?)^\2```", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(rf"(?:\$ )?(?:\w+=\S* )*((?:finetune |python (?:-m )?finetune|(?:{'|'.join(LAUNCHERS)}) ).*)")


def name_of(path):
    return str(path.relative_to(ROOT))


def blocks_in(page, *languages):
    """The text of its fenced blocks, but for those that follow `<!-- not run: the reason -->`."""
    return [
        re.sub(f"(?m)^{indent}", "", text)
        for is_skipped, indent, language, text in _BLOCK.findall(page.read_text("utf-8"))
        if language in languages and not is_skipped
    ]


def commands_in(path):
    """The words of each `finetune` command in a page's shell blocks, or in a recipe's indented comments."""
    if path.suffix == ".yaml":
        text = "\n".join(re.findall(r"^#   (.*)", path.read_text("utf-8"), re.MULTILINE))
    else:
        text = "\n".join(blocks_in(path, "", "bash", "sh", "console"))
    matches = map(_COMMAND.match, text.replace("\\\n", " ").splitlines())
    return [shlex.split(re.split(" [>|] ", match[1])[0], comments=True) for match in matches if match]
