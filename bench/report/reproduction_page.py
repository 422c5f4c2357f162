"""The page that sets both papers beside our results."""

from rejectbench.bench.report import figures_paper1, figures_paper2
from rejectbench.bench.report.beside_papers import TRANSFER_TABLES, six_by_six
from rejectbench.bench.report.page import Page
from rejectbench.bench.report.stored import Run
from rejectbench.bench.report.tables import Tables


def reproduction_page(run: Run, tables: Tables) -> Page:
    """tables: the run's own, the papers' and the claims."""
    page = Page("The papers, reproduced")
    page.text(
        f"From a run of size `{run.manifest['size']}`. Columns that start with *paper* are the published values. "
        "Ranges in parentheses are exact 95% intervals. Each verdict is one test at the 5% level, on one trained "
        "network for each recipe. Where a claim has no number, the evidence says what we took it to need."
    )
    _first_paper(page, run, tables)
    _second_paper(page, run, tables)
    return page


def _first_paper(page: Page, run: Run, tables: Tables) -> None:
    frames, draw = run.frames, figures_paper1
    page.text("## Deep-RBF Networks Revisited (Habib Zadeh, Hosseini and Sra)", "### Claims")
    page.table(tables["claims"].query("paper == 1").drop(columns="paper"))
    titles = {
        1: "accuracy by distance form, without rejection",
        2: "accuracy by training noise, and with weight decay",
        3: "targeted FGSM, IGSA and GA",
        4: "the same with weight decay",
        8: "targeted L-BFGS, on digits and on rubbish",
    } | {
        number: f"transfer of targeted {attack.upper()}: % fooled (% rejected)"
        for attack, number in TRANSFER_TABLES.items()
    }
    for number, title in sorted(titles.items()):
        table = tables[f"paper1_table{number}"]
        page.text(f"### Table {number}: {title}")
        page.table(six_by_six(table) if number in TRANSFER_TABLES.values() else table)
    page.text("The full N x N matrices are in [transfer/](transfer/).", "### Two seeds of one recipe")
    page.table(tables["seeds"])
    page.text(
        "### Negative examples, and other ways to set the threshold",
        "`rbf-ml-negatives` also trains on uniform noise and shuffled digits (eq. 3.2); it never sees Gaussian rubbish "
        "or Fashion-MNIST. A digit is right when it is accepted as its label, anything else when it is rejected.",
    )
    page.table(tables["negatives"])
    page.text("### LeNet5's first strategy", "Fixed parameter vectors and loss 2.5. The paper gives no figure for it.")
    page.table(tables["variants"].query("model == 'lenet5-fixed'"))
    page.text("### Figures")
    page.figure(
        "paper1_figure3", "Figure 3: decision surfaces. White is rejected.", draw.decision_surfaces, frames["surfaces"]
    )
    page.figure("paper1_figure4", "Figure 4: the feature space.", draw.feature_map, frames["features"])
    page.figure(
        "paper1_figure5",
        "Figure 5: each class's output, with one dimension and no bias.",
        draw.output_histograms,
        frames["outputs"],
    )
    page.figure(
        "paper1_figure6",
        "Figure 6: accuracy against lambda, with the SoftML loss.",
        draw.accuracy_against_lambda,
        tables["variants"],
    )
    page.figure(
        "paper1_figure7",
        "Figure 7: accuracy against lambda_eval, whole and close up.",
        draw.accuracy_against_lambda_eval,
        frames["lambda_eval"],
    )
    for number, goal in ((8, "targeted"), (9, "untargeted")):
        page.text(f"![{goal}](figures/{goal}_success.png)", f"*Figure {number}: success of the {goal} attacks.*")
    rounding = "A dot marks an image that no longer fools the model once it is rounded to 8 bits."
    page.figure("paper1_figure10", f"Figure 10: L-BFGS from rubbish. {rounding}", draw.rubbish_grid, frames["images"])
    page.figure("paper1_figure11", f"Figure 11: L-BFGS from digits. {rounding}", draw.digit_grid, frames["images"])


def _second_paper(page: Page, run: Run, tables: Tables) -> None:
    moons, draw = run.frames["moons"], figures_paper2
    ours = ["duq", "duq-paper", "duq-nopenalty", "cnn-screened"]
    page.text("## Interpretable Learning with Distance Aware RBF Networks (Cramer and Allen)")
    page.text(
        "`duq-paper` is the paper's method, and the claims and figures are about it. `duq` also trains on distorted "
        "digits as negative examples.",
        "### Claims",
    )
    page.table(tables["claims"].query("paper == 2").drop(columns="paper"))
    page.text(
        "### Table 1: screening at 0.7",
        "The paper's ambiguous rows are for the real Ambiguous-MNIST; ours are for the set named.",
    )
    page.table(tables["paper2_table1"])
    for name, title in (
        ("equal_coverage", "At equal coverage"),
        ("separation", "Do SNR and confidence separate the three sets?"),
    ):
        page.text(f"### {title}")
        page.table(tables[name][tables[name].model.isin(ours)])
    page.text(
        "### Two moons",
        "Distance correlation is Pearson's r between all pairs' distances in the input and in the hidden space.",
    )
    page.table(tables["moons"])
    page.text("### Figures")
    for number, model in (("2a", "rbf, no penalty"), ("2b", "rbf, with penalty"), ("3", "softmax")):
        mark = "The dashed line is the decision boundary." if model == "softmax" else "Rings are centroids."
        page.figure(
            f"paper2_figure{number}",
            f"Figure {number}: {model}. {mark}",
            draw.hidden_spaces,
            moons[moons.model == model],
        )
    page.figure("paper2_figure4", "Figure 4: confidence over the plane.", draw.confidence_maps, moons)
    page.figure("paper2_figure5", "Figure 5: the three sets.", draw.samples, run.frames["samples"], run)
    page.figure("paper2_figure6", "Figure 6: what is accepted, and why the rest is rejected.", draw.outcomes, run)
    for number, model in (("7", "duq-paper"), ("8", "cnn-screened")):
        page.figure(
            f"paper2_figure{number}", f"Figure {number}: confidence and SNR of {model}.", draw.densities, run, model
        )
