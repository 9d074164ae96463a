"""Renders chat messages through a checkpoint's template, which is untrusted and so runs in a sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ffncc.support.errors import InputError
from ffncc.support.interface import TextSettings


class _GenerationTag(Extension):
    """The tag that marks an assistant's turn for training. Here it only gives its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


@functools.lru_cache(16)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, helpers)


def render_chat(name: str, messages: Sequence[Any], text: TextSettings, variables: Mapping[str, Any]) -> str:
    """The text that asks the model for the assistant's next turn."""
    if not text.chat_template:
        raise InputError(f"{name}: is a chat, but this model has no chat template; give it a text")
    for at, message in enumerate(messages):
        if not (
            isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}
        ):
            raise InputError(f"{name}[{at}]: is no message; give {{'role': 'user', 'content': 'Hello'}}")
    usual = {"add_generation_prompt": True, "tools": None, "documents": None, **text.special_tokens}
    try:
        return _compiled(text.chat_template).render({**usual, **variables, "messages": messages})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"{name}: the model's chat template failed on it: {error}") from error
