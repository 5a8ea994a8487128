"""The chat template of DeepSeek V3.2, whose checkpoint has a Python program in the place of one. No torch.

It lists no tools, so the prompt describes them as for any such template.
"""

# The model's markers have a wide bar and a low block, for which this has | and ~.
DEEPSEEK_V32_TEMPLATE = r"""
{%- set thinks = thinking or enable_thinking %}
{%- set asked = namespace(last=-1) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{{- '<|begin~of~sentence|>' }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content }}
    {%- elif message.role == 'user' %}
        {{- '<|User|>' + message.content }}
    {%- elif message.role == 'tool' %}
        {{- '\n\n<function_results>' if loop.first or loop.previtem.role != 'tool' }}
        {{- '\n<result>' + message.content + '</result>' }}
        {{- '\n</function_results>\n\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- elif message.role == 'assistant' %}
        {{- '<|Assistant|>' if loop.first or loop.previtem.role != 'tool' }}
        {{- '<think>' + (message.reasoning_content or '') if thinks and loop.index0 > asked.last }}
        {{- '</think>' + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n\n<|DSML|function_calls>\n' if loop.first }}
            {{- '<|DSML|invoke name="' + call.function.name + '">\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '<|DSML|parameter name="' + key + '" string="' }}
                {{- 'true">' + value if value is string else 'false">' + value | tojson }}
                {{- '</|DSML|parameter>' + ('' if loop.last else '\n') }}
            {%- endfor %}
            {{- '\n</|DSML|invoke>\n' + ('</|DSML|function_calls>' if loop.last else '') }}
        {%- endfor %}
        {{- '<|end~of~sentence|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|Assistant|>' if messages[-1].role != 'tool' }}
    {{- '<think>' if thinks else '</think>' }}
{%- endif %}""".translate({ord("|"): "\uff5c", ord("~"): "\u2581"}).replace("\uff5c tojson", "| tojson")
