"""Sample units and hindsight: what a buffer reads around each step that its sampler has drawn."""
