"""Short chat templates that write tools and reasoning as the families of models do, and refuse what theirs refuse."""
# ruff: noqa: E501, RUF001

QWEN = """\
{% if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_thinking %}<think>
{% endif %}
{% endif %}"""

LLAMA = """\
{% if tools is not none %}Functions: {{ tools | tojson }}{% endif %}
{% for message in messages %}
<|start_header_id|>{{ message.role }}<|end_header_id|>
{% if 'tool_calls' in message %}
{% if message.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
{% set call = message.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ message.content }}{% endif %}<|eot_id|>
{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""

_MISTRAL = """\
{% macro checked(id) %}{{ id if id | length == 9 else raise_exception('Ids have nine characters.') }}{% endmacro %}
{% if tools is not none %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for message in messages %}
{% if message.tool_calls %}CALLS
{% elif message.role == 'tool' %}[TOOL_RESULTS]{{ checked(message.tool_call_id) }} {{ message.content }}[/TOOL_RESULTS]
{% elif message.role == 'assistant' %}{{ message.content }}</s>
{% else %}[INST]{{ message.content }}[/INST]{% endif %}
{% endfor %}"""

MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    '[TOOL_CALLS][{% for call in message.tool_calls %}{{ (call.function | tojson)[:-1] }}, "id": '
    '"{{ checked(call.id) }}"}{% if not loop.last %}, {% endif %}{% endfor %}]',
)
MISTRAL_ARGS = _MISTRAL.replace(
    "CALLS",
    "{% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ checked(call.id) }}"
    "[ARGS]{{ call.function.arguments | tojson }}{% endfor %}",
)

NO_SYSTEM = """\
{% for message in messages %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Turns must alternate.') }}{% endif %}
{{ message.role }}: {{ message.content }}
{% endfor %}"""

_TURNS = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('The system message comes first.') }}{% endif %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content and loop.last %}{{ '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}
{{- message.content }}
{%- if message.tool_calls %}{% set calls = message.tool_calls | map(attribute='function') | list %}CALLS{% endif -%}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}{% endif %}"""

QWEN_TAGS = _TURNS.replace(
    "CALLS",
    "{% for call in calls %}{{ '\\n' if not loop.first else '\\n\\n' if message.content }}<tool_call>\n"
    "<function={{ call.name }}>\n{% for key, value in call.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}\n"
    "</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}",
)
LING = _TURNS.replace(
    "CALLS",
    "{% for call in calls %}{{ '\\n' if message.content or not loop.first }}<tool_call>{{ call.name }}\n"
    "{% for key, value in call.arguments.items() %}<arg_key>{{ key }}</arg_key>\n"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}{{ '\\n' }}</tool_call>"
    "{% endfor %}",
)
LFM = _TURNS.replace(
    "CALLS",
    "<|tool_call_start|>[{% for call in calls %}{{ call.name }}({% for key, value in call.arguments.items() %}"
    "{{ key }}={{ '%r' | format(value) }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}"
    "{% endfor %}]<|tool_call_end|>",
)
DEEPSEEK_TAGS = _TURNS.replace(
    "CALLS",
    "{{ '\\n\\n' }}<｜DSML｜function_calls>\n{% for call in calls %}<｜DSML｜invoke name=\"{{ call.name }}\">\n"
    '{% for key, value in call.arguments.items() %}<｜DSML｜parameter name="{{ key }}" '
    'string="{{ value is string | tojson }}">{{ value if value is string else value | tojson }}</｜DSML｜parameter>\n'
    "{% endfor %}</｜DSML｜invoke>\n{% endfor %}</｜DSML｜function_calls>",
)
KIMI = _TURNS.replace(
    "CALLS",
    "<|tool_calls_section_begin|>{% for call in message.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
)
UNHEARD_OF = (
    _TURNS.replace(
        "CALLS",
        "<<do>>{% for call in calls %} run {{ call.name }} with{% for key, value in call.arguments.items() %}"
        " <set {{ key }}>{{ value if value is string else value | tojson }}<unset>{% endfor %} <go>{% endfor %}<<done>>",
    )
    .replace("</think>", "[AHA]")
    .replace("<think>", "[HMM]")
    .replace("enable_thinking is false", "skip_reasoning")
)

DEEPSEEK = """\
{% for message in messages if message.role == 'system' %}{{ message.content }}{% endfor %}
{% for message in messages %}
{% if message.role == 'user' %}<｜User｜>{{ message.content }}
{%- elif message.role == 'tool' %}<｜tool▁output▁begin｜>{{ message.content }}<｜tool▁output▁end｜>
{%- elif message.role == 'assistant' %}<｜Assistant｜></think>{{ message.content.split('</think>')[-1] }}
{%- if message.tool_calls %}<｜tool▁calls▁begin｜>{% for call in message.tool_calls %}<｜tool▁call▁begin｜>
{{- call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>
{%- endif %}<｜end▁of▁sentence｜>{% endif %}
{% endfor %}
{% if add_generation_prompt and messages[-1].role != 'tool' %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}
{%- endif %}"""

GEMMA_4 = """\
{% macro show(value) %}
{% if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ '{' }}{% for key, each in value | dictsort %}{{ key }}:{{ show(each) }}
{{- ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif value is sequence %}[{% for each in value %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{% endmacro %}
{% if tools or enable_thinking %}<|turn>system
{{ '<|think|>' if enable_thinking }}{% for tool in tools or [] %}<|tool>{{ show(tool.function) }}<tool|>{% endfor %}<turn|>
{% endif %}
{% for message in messages %}
{% if message.role == 'tool' %}{{ message.content }}<tool_response|>{% continue %}{% endif %}
<|turn>{{ message.role | replace('assistant', 'model') }}
{% if message.reasoning_content and message.tool_calls %}<|channel>thought
{{ message.reasoning_content }}
<channel|>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) -}}
<tool_call|>{% endfor %}{{ '<|tool_response>' if message.tool_calls else '<turn|>\\n' }}
{%- endfor %}
{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model
{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"""

HARMONY = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>
{%- if tools %}<|start|>developer<|message|>{% for tool in tools %}// {{ tool.function.description }}
type {{ tool.function.name }} = ({{ tool.function.parameters.properties.keys() | join(', ') }}) => any;
{% endfor %}<|end|>{% endif %}
{% for message in messages %}
{% if message.role != 'assistant' %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>
{%- continue %}{% endif %}
{% if message.tool_calls and message.thinking and message.content %}{{ raise_exception('One or the other.') }}{% endif %}
{% set thought = message.thinking or (message.tool_calls and message.content) %}
{% if thought %}<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}
{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}
<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ message.content }}{{ '<|return|>' if loop.last else '<|end|>' }}
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

NEMO = """\
{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% set turns = messages[1:] if messages[0].role == 'system' else messages %}
{% for message in turns if message.role != 'tool' and not message.tool_calls %}
{% if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate.') }}{% endif %}
{% endfor %}
{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for message in turns %}
{% if message.role == 'user' %}[INST]{{ system ~ '\\n\\n' if system and loop.last }}{{ message.content }}[/INST]
{%- elif message.role == 'tool' %}[TOOL_RESULTS]{{ message.content }}[/TOOL_RESULTS]
{%- elif message.tool_calls %}[TOOL_CALLS]{{ message.tool_calls | map(attribute='function') | list | tojson }}</s>
{%- else %}{{ message.content or raise_exception('An answer needs text.') }}</s>{% endif %}
{% endfor %}"""

SMOLLM3 = """\
<|im_start|>system
Reasoning Mode: {{ '/no_think' if enable_thinking is false else '/think' }}
{% if tools %}<tools>{{ tools | tojson }}</tools> Call with a JSON object inside <tool_call></tool_call>.{% endif %}
<|im_end|>
{% for message in messages %}
<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n' if enable_thinking is false }}{% endif %}"""
