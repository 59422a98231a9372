from torchrepro.model.cells.cases import labels


def test_labels_take_only_as_much_path_as_they_need():
    paths = ["/r/a/x/case_1.py", "/r/b/x/case_1.py", "/r/c/case_1.py", "/r/c/case_2.py"]
    found = labels([*((path, "same") for path in paths), (paths[0], "alone")])
    assert list(found.values()) == ["a/x/same", "b/x/same", "case_1/same", "case_2/same", "alone"]
