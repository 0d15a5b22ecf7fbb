id: null # a Hugging Face model, a folder, or the server's name for its model
url: null # an OpenAI-compatible server; with none, the model runs in this process
writes: null # true for a local model that is large enough to write JSON and rewrite
allow_remote: false
key_variable: null # the name of the environment variable that holds a key
context: 8192
concurrency: 4
timeout: 300
retries: 2
token_budget: null
thinking_tokens: 4096 # room for thoughts, which is given once the model is seen to think
