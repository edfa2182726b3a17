"""The nn.Module and its layers: imputation, terms and links."""
