# A small GPT-2 that learns English, a byte at a time, from the quotations in the `fortunes` package
# of Debian and Ubuntu. About a minute on two cores.
name: fortunes
model:
  config:
    model_type: gpt2
    n_layer: 4
    n_head: 4
    n_embd: 128
    n_positions: 64
    vocab_size: 256
    resid_pdrop: 0
    embd_pdrop: 0
    attn_pdrop: 0
data:
  train:
    - /usr/share/games/fortunes/art
    - /usr/share/games/fortunes/computers
    - /usr/share/games/fortunes/cookie
    - /usr/share/games/fortunes/definitions
    - /usr/share/games/fortunes/literature
    - /usr/share/games/fortunes/people
    - /usr/share/games/fortunes/science
    - /usr/share/games/fortunes/work
  valid: [/usr/share/games/fortunes/wisdom]
batch: {size: 12}
steps: 2000
optimizer: {lr: 2e-3, beta2: 0.99, weight_decay: 0.1}
schedule: {kind: cosine, warmup_steps: 100, min_lr: 1e-4}
sample: {prompts: ["The best way to"], every_steps: 0, tokens: 48, temperature: 0.7, top_k: 10}
