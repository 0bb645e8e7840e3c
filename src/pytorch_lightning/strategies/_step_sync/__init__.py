"""The parts of :class:`~pytorch_lightning.strategies.ddp_step_sync.StepSyncDDPStrategy`. Nothing here is public."""
