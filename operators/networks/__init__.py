"""The networks inside an operator. Each maps (batch, inputs) to (batch, outputs)."""
