# Teaches a small chat model a few answers, through low-rank adapters.
name: chat
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data: {train: [chat.jsonl], sequence_length: 128}
batch: {size: 6}
steps: 40
optimizer: {lr: 2e-3}
schedule: {kind: linear, warmup_steps: 4}
sample: {prompts: ["What is a loss scale?"], chat: true, every_steps: 20, tokens: 40}
export: {dtype: bf16}
