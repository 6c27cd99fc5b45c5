from mechplan.methods.check.report import check_model


def test_every_method_checks_out(gpus, gpu_model):
    summary = check_model(gpu_model("gemma2", gpus)).summary
    assert set(summary["methods"].values()) == {"right"} and summary["device"] == "gpu:0"
    assert all(finding.startswith("yes") for finding in summary["assumptions"].values())


def test_tf32_is_named_and_allowed_for(rules, gpu_model):
    rules.tf32 = True
    summary = check_model(gpu_model("llama")).summary
    assert set(summary["methods"].values()) == {"right"} and summary["precision"] == "TF32"
