"""Real chat templates, from trl's copies and from Mistral's own library."""

import functools
import subprocess

from support.environments import environment


@functools.cache
def source_of(name):
    python = environment("templates", layered=True, no_deps=True)
    if not name.startswith("mistral v"):
        return next(python.parents[1].glob(f"lib/*/*/trl/chat_templates/{name}.jinja")).read_text()
    code = f"""
from mistral_common.integrations.chat_templates.template_generator import *
version = TokenizerVersion.{name.split()[1]}
print(build_chat_template(TemplateConfig(version=version, spm={name.endswith("spm")})), end="")
"""
    return subprocess.check_output([python, "-c", code], text=True)
