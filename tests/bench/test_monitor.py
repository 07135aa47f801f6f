from tunnelprobe import benchmark


def test_each_step_is_timed_beside_a_pass_over_as_many_images():
    table = benchmark("monitor", n_images=50, size=16, steps=2, device="cpu")
    assert table["step", "n_images"].rows() == [(0, 50), (1, 50)]
    assert (table["over_forward"] == table["seconds"] / table["forward_seconds"]).all()
