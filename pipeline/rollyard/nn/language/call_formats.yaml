# How each family of models writes a tool call, as fields of a response template of Transformers.
# A format is chosen by reading a call that the model's chat template has written.

Hermes, Qwen and Rollyard's own:
  tool_calls:
    open_pattern: '\s*<tool_call>'
    close: </tool_call>
    content: json
    transform: {type: function, function: "{content}"}

Qwen3-Coder, Qwen3.5 and Nemotron:
  tool_calls:
    open_pattern: '\s*<tool_call>\s*<function=(?P<name>[^>\n]*)>'
    close_pattern: '</function>\s*</tool_call>'
    content: xml-inline
    content_args: {tag_pattern: '<parameter=(?P<key>[^>\n]*)>\n?(?P<value>.*?)\n?</parameter>'}

GLM:
  tool_calls:
    open_pattern: '\s*<tool_call>(?P<name>[^<\s]*)(?=[<\s])'
    close: </tool_call>
    content: xml-inline
    content_args:
      tag_pattern: '<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>'

Llama 3:
  tool_calls:
    open_pattern: '(?:<\|python_tag\|>)?(?=\{"name":\s*"[^"]*",\s*"parameters":)'
    close: [<|eot_id|>, <|eom_id|>]
    content: json
    transform:
      type: function
      function: {name: "{content.name}", arguments: "{content.parameters}"}

Mistral:
  tool_calls:
    open_pattern: '\[TOOL_CALLS\](?P<name>[^\[\s]+)\[ARGS\]'
    close_pattern: '(?=\[TOOL_CALLS\])'
    content: json

Mistral 7B and NeMo:
  tool_calls:
    open: "[TOOL_CALLS]"
    content: json
    repeats: false
    transform_each: true
    transform: {type: function, function: {name: "{name}", arguments: "{arguments}"}}

LFM:
  tool_calls:
    open: <|tool_call_start|>
    close: <|tool_call_end|>
    content: python-call-list
    repeats: false
    transform_each: true
    transform: {type: function, function: {name: "{name}", arguments: "{arguments}"}}

Gemma 4:
  reasoning_content: {open: "<|channel>thought\n", close: <channel|>}
  tool_calls:
    open_pattern: '<\|tool_call>call:(?P<name>[^{]*)(?=\{)'
    close: <tool_call|>
    content: json
    content_args: {unquoted_keys: true, string_delims: [['<|"|>', '<|"|>']]}

gpt-oss:
  reasoning_content:
    open: <|channel|>analysis<|message|>
    close: <|end|><|start|>assistant
  content: {open_pattern: '<\|channel\|>(?:final|commentary)<\|message\|>'}
  tool_calls:
    open_pattern: '(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)(?:[^<]|<\|channel\|>|<\|constrain\|>)*<\|message\|>'
    close: <|call|>
    content: json

DeepSeek-V4:
  tool_calls:
    open_pattern: '\s*(?:<｜DSML｜ calls>\s*)?<｜DSML｜ invoke name="(?P<name>[^"]*)">'
    close_pattern: '</｜DSML｜ invoke>(?:\s*</｜DSML｜ calls>)?'
    content: xml-inline
    content_args:
      tag_pattern: '<｜DSML｜ parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</｜DSML｜ parameter>'

MiniCPM:
  tool_calls:
    open_pattern: '\s*<function name="(?P<name>[^"]*)">'
    close: </function>
    content: xml-inline
    content_args:
      tag_pattern: '<param name="(?P<key>[^"]*)">(?:<!\[CDATA\[)?(?P<value>.*?)(?:\]\]>)?</param>'
