"""Titles that distinguish the sections of one document."""

from operator import attrgetter

from harness.report.summary import Section, group_by


def get_dataset_name(section: Section) -> str:
    return section.identity.dataset + " (synthetic)" * section.is_synthetic


def get_titles(sections: list[Section]) -> list[str]:
    """Each section's data set and conditions."""
    return [
        f"{get_dataset_name(section)}: {', '.join([*_list_conditions(section), *environment])}"
        for section, environment in zip(sections, _list_environments(sections), strict=True)
    ]


def get_short_titles(sections: list[Section]) -> list[str]:
    """Like `get_titles`, without the conditions that all sections share."""
    shared = get_shared_conditions(sections)
    titles = []
    for section, environment in zip(sections, _list_environments(sections), strict=True):
        conditions = [each for each in _list_conditions(section) if each not in shared]
        titles.append(", ".join([get_dataset_name(section), *conditions, *environment]))
    return titles


def get_shared_conditions(sections: list[Section]) -> list[str]:
    first, *others = map(_list_conditions, sections)
    return [condition for condition in first if all(condition in each for each in others)]


def _list_conditions(section: Section) -> list[str]:
    identity = section.identity
    setting = "inductive" if identity.inductive else "transductive"
    setting = "link prediction" if identity.task == "link" else setting
    return [identity.metric, f"{identity.split} split", setting]


def _list_environments(sections: list[Section]) -> list[list[str]]:
    """For each section, the versions and hardware that differ among the sections of its task."""
    shared = {
        task: set.intersection(*({*each.software, *each.platform} for each in group)) | {""}
        for task, group in group_by(sections, attrgetter("task")).items()
    }
    return [
        [
            part
            for part in (*section.software, *section.platform)
            if part not in shared[section.task]
        ]
        for section in sections
    ]
