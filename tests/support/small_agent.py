"""A minimal agent to run as a command target: `small_agent.py MODEL PROMPT`. It saves its messages in the session."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

model_name, prompt = sys.argv[1:3]
messages_path = Path(os.environ["KIT_SESSION_DIR"], "messages.json")
messages = json.loads(messages_path.read_text()) if messages_path.exists() else []
messages.append({"role": "user", "content": prompt})
while True:
    messages_path.write_text(json.dumps(messages))
    body = json.dumps({"model": model_name, "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    with urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)) as response:
        message = json.load(response)["choices"][0]["message"]
    messages.append(message)
    for call in message.get("tool_calls", []):
        command = json.loads(call["function"]["arguments"])["command"]
        output = subprocess.getoutput(command)
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    if "tool_calls" not in message:
        messages_path.write_text(json.dumps(messages))
        print(message["content"])
        break
