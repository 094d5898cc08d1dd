def test_never_reached():
    assert __name__
