"""Small chat templates, each with a habit of some real ones."""

import tiny

TURN = "[{{ m.role }}] {{ m.content }}</s>\n"
END = "{% if add_generation_prompt %}[assistant] {% endif %}"


def turns(condition="true", before="", turn=TURN):
    return before + "{% for m in messages if " + condition + " %}" + turn + "{% endfor %}" + END


NO_FIRST_TOKEN = turns()
DATED = turns(before="<s>{% if strftime_now is defined %}It is {{ strftime_now('%-d %B %Y, %a %m/%d') }}.\n{% endif %}")
OPTIONAL = (
    turns(before="<s>{% for tool in tools or [] %}Tool: {{ tool | tojson }}\n{% endfor %}")
    + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
NO_DEVELOPER = turns("m.role != 'developer'", "<s>")
FIRST_SYSTEM_ONLY = turns("m.role not in ['system', 'developer'] or m is sameas messages[0]", "<s>")
ALTERNATING = turns(
    before="<s>",
    turn="{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Roles alternate') }}{% endif %}"
    + TURN,
)
LAST_ONLY = "<s>{{ messages[-1].content }}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments }}{% endfor %}"
NATIVE_TOOLS = turns(before="<s>", turn=CALLS + "{{ m.reasoning_content or '' }}" + TURN)
MAPPED_ARGUMENTS = NATIVE_TOOLS.replace(
    "{{ call.function.arguments }}",
    "{% if call.function.arguments is mapping %}{{ call.function.arguments | tojson }}{% endif %}",
)
QUOTED_ARGUMENTS = NATIVE_TOOLS.replace("call.function.arguments", "call.function.arguments | tojson")
PARTS_ONLY = turns(
    before="<s>", turn=TURN.replace("{{ m.content }}", "{% for x in m.content %}{{ x.text }}{% endfor %}")
)
ALL = {name: text for name, text in vars().items() if name.isupper() and "messages" in text} | {"USUAL": tiny.CHAT}
