# A small encoder-decoder that learns to read digits as a number, a byte at a time. It is scored on a
# tenth that it has not seen. For sentences, name a tokenizer.json as data.tokenizer.
name: numbers
model:
  config:
    model_type: bart
    vocab_size: 256
    d_model: 96
    encoder_layers: 2
    decoder_layers: 2
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    encoder_ffn_dim: 192
    decoder_ffn_dim: 192
    max_position_embeddings: 48
data: {train: [numbers.jsonl], valid_fraction: 0.1}
batch: {size: 32}
steps: 1500
label_smoothing: 0.1
optimizer: {lr: 2e-3, beta2: 0.98}
schedule: {kind: inverse_sqrt, warmup_steps: 200}
checkpoint: {every_steps: 50, average_last: 4}
sample: {prompts: [five one two, three eight]}
