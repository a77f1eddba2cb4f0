"""Offers the templates of models that do not exist, whose markers are nowhere in the product's source."""

from support.output_formats import each_call, writing

_ARGUMENTS = (
    "{{% for key, value in c.arguments.items() %}}{}{{{{ '' if loop.last else {!r} }}}}{{% endfor %}}"
)
_RAW = "{{ value if value is string else value | tojson }}"
_FANCY = (
    "{% macro fancy(v) %}{% if v is string %}\u00ab\u00b7{{ v }}\u00ab\u00b7{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v.items() %}{{ k }}: {{ fancy(item) }}{{ '' if loop.last else ', ' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}{{ fancy(item) }}{{ '' if loop.last else ', ' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_TREE = (
    "{% macro tree(k, v) %}<<{{ k }}>>{% if v is mapping %}"
    "{% for a, b in v.items() %}{{ tree(a, b) }}{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is sequence %}{% for b in v %}{{ tree('li', b) }}{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}<</{{ k }}>>{% endmacro %}"
)
_THOUGHT = "{{ m.reasoning_content }}"
INVENTED = {
    "object with the arguments first": writing(
        "<|deeds|>"
        + each_call(
            '{"with": {{ c.arguments | tojson }}, "nr": {{ loop.index }}, "deed": "{{ c.name }}"}', "; "
        )
        + "<|/deeds|>",
        reasoning=f"<|mull|>{_THOUGHT}<|/mull|>",
    ),
    "nested object": writing(
        each_call("[ERRAND]{{ {'ref': call.id, 'job': c} | tojson }}[/ERRAND]"),
        reasoning=f"[PONDER]\n{_THOUGHT}\n[/PONDER]\n",
    ),
    "name and JSON": writing(
        each_call("\n@@run {{ c.name }} #{{ loop.index0 }}\n{{ c.arguments | tojson }}\n@@done"),
        reasoning=f"Musing:\n{_THOUGHT}\nVerdict:\n",
    ),
    "tags in other brackets": writing(
        each_call(
            "\u27e6do {{ c.name }}\u27e7"
            + _ARGUMENTS.format("\u27e6put {{ key }}\u27e7" + _RAW + "\u27e6/put\u27e7", "")
            + "\u27e6/do {{ c.name }}\u27e7"
        ),
        reasoning=f"<inner:voice>{_THOUGHT}</inner:voice>",
        content="{{ '<aloud>%s</aloud>' % m.content if m.content and m.role != 'user' else m.content }}",
    ),
    "tags that state the type": writing(
        "<|zorp|>\n"
        + each_call(
            "<zorp fn='{{ c.name }}'>\n"
            + _ARGUMENTS.format("<bit id='{{ key }}' text='{{ value is string }}'>" + _RAW + "</bit>\n", "")
            + "</zorp>\n"
        )
        + "<|prez|>"
    ),
    "JSON in tags": writing(
        each_call(
            "<quest>{{ c.name }}"
            + _ARGUMENTS.format("<slot>{{ key }}<is>{{ value | tojson }}</slot>", "")
            + "</quest>"
        )
    ),
    "nested tags": _TREE
    + writing(
        each_call("<|chore|>{{ c.name }}\n" + _ARGUMENTS.format("{{ tree(key, value) }}", "") + "<|erohc|>")
    ),
    "quotes of its own": _FANCY
    + writing(
        each_call(
            "<|wield|>{{ c.name }}("
            + _ARGUMENTS.format("{{ key }} => {{ fancy(value) }}", "; ")
            + ")<|sheathe|>"
        )
    ),
    "unmarked Python": writing(
        "["
        + each_call(
            "{{ c.name }}(" + _ARGUMENTS.format("{{ key }}={{ ([value] | string)[1:-1] }}", ", ") + ")", ", "
        )
        + "]",
        content="{% if not m.tool_calls %}{{ m.content }}{% endif %}",
    ),
    "recipients": (
        "{{ tools | tojson }}{% for m in messages %}"
        "{% if m.reasoning_content %}<|from|>assistant->soul<|body|>" + _THOUGHT + "<|over|>{% endif %}"
        "{% if m.tool_calls %}"
        + each_call("<|from|>assistant->{{ c.name }}<|body|>{{ c.arguments | tojson }}", "<|over|>")
        + "{% else %}<|from|>{{ m.role }}->editor<|body|>{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant{% endif %}"
    ),
}
