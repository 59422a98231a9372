from torchrepro.model.cells.records import exit_status
from torchrepro.model.summaries import summary


def test_the_closing_summary_reads_the_same_from_abridged_cells(published):
    for cells in (run.cells for run in published):
        abridged = [*map(summary.abridged, cells)]
        assert summary.matrix(abridged) == summary.matrix(cells)
        assert summary.remarks(abridged) == summary.remarks(cells)
        assert exit_status(abridged) == exit_status(cells)
