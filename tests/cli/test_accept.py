from support import step_case


def test_accept_turns_a_red_run_green_and_keeps_the_users_comments(project):
    project.case(step_case("y = -y"))
    project.write("expectations.toml", "# mine\n")
    command = ("run", ".", "--mode", "cpu", "--no-timing")
    assert project.cli(*command).status == 1
    assert "1 expectation added" in project.cli("accept", "latest").out
    assert project.cli(*command).status == 0
    assert (project.path / "expectations.toml").read_text().startswith("# mine\n")
