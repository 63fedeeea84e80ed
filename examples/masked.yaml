# Adapts BERT's last block to quotations from the `fortunes` package.
name: masked
model:
  pretrained: google-bert/bert-base-uncased
  trainable: ["*.layer.11.*"]
data:
  train: [/usr/share/games/fortunes/computers]
  valid_fraction: 0.05
  sequence_length: 64
batch: {size: 8}
steps: 50
optimizer: {lr: 1e-4}
validate: {every_steps: 25}
sample: {prompts: ["Real programmers do not [MASK]."]}
