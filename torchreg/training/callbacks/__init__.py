"""Lightning callbacks. Each holds its `RegressionModule`, because hooks receive it typed as any `LightningModule`."""
