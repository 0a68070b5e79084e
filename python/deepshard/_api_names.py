"""Makes the engine's messages name Python's calls instead of those of C++."""

from . import _C

_C.set_api_names(
    [
        ("Engine::with_whole_weights", "zero.GatheredParameters"),
        ("with_whole_weights", "zero.GatheredParameters"),
        ("Engine::forward", "the model's forward pass"),
        ("Engine::measure_expert_load", "engine.measure_expert_load"),
        ("mesh.data().rank()", "engine.data_group.rank"),
        ("Engine::backward", "engine.backward"),
        ("Engine::gradient", "utils.safe_get_full_grad"),
        ("deepshard::checkpoint", "deepshard.checkpointing.checkpoint"),
        ("deepshard::Pipeline", "PipelineModule"),
        ("torch::autograd::grad", "torch.autograd.grad"),
        ("set Options::default_optimizer", "pass one to initialize"),
        ("stage 0 without tensor parallelism", "stage 0"),
        (
            "was absent when the engine was created, or frozen and not dense floats of its own, so it "
            "cannot be trained; create the engine with it trainable",
            "has been added or replaced since initialize, so it cannot be trained; change the model before "
            "initialize",
        ),
        ("the factory made", "the code under zero.Init made"),
        ("outside the factory", "outside zero.Init"),
        (
            "Only operators can use it; to fill it from raw memory, use copy_(from_blob(...)).",
            "Use it inside zero.GatheredParameters, or pass its model to initialize.",
        ),
    ]
)
