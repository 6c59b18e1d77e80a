"""Follow the ladder file and the secrets that it names. A file that is refused changes nothing."""

import logging
from collections.abc import Sequence

from fallback_ladder.rungs.config import ConfigError, Source
from fallback_ladder.rungs.config.source import Rule

POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, source: Source, rules: Sequence[Rule] = (), secrets: bool = True) -> None:
        """Raises ConfigError. Without `secrets`, it only vets a file for a router that runs elsewhere."""
        self._judged = self._seen = source.fingerprint()
        self.settings = source.settings(secrets=secrets, rules=rules)
        self.live = self._offered = source
        self.refused: str | None = None
        self._rules, self._secrets = rules, secrets
        self._is_out_of_files = False

    def offer(self, source: Source) -> None:
        """New text for a file that is not on this machine."""
        self._offered = source

    def check(self) -> bool:
        """Returns whether `settings` changed. Blocks on the disk."""
        judged = self._judged
        try:
            has_changed = self._check()
        except OSError as error:
            if not self._is_out_of_files:
                log.warning(
                    "The router cannot open a file or accept a connection: %s. See `ulimit -n`.", error.strerror
                )
            self._judged, self._is_out_of_files = judged, True  # an edit that could not be read is tried again
            return False
        self._is_out_of_files = False
        return has_changed

    def _check(self) -> bool:
        try:
            source = self._offered.reread()
        except ConfigError as error:
            if self._is_news(str(error)):
                self.refused = str(error)
            return False
        if not self._is_news(source.fingerprint()):
            return False
        try:
            self.settings = source.settings(secrets=self._secrets, rules=self._rules)
        except ConfigError as error:
            self.refused = str(error)
            return False
        self.live, self.refused = source, None
        return True

    def _is_news(self, fingerprint: str) -> bool:
        """A change must be seen twice running, since half of a file that is being saved may well be valid."""
        is_steady, self._seen = fingerprint == self._seen, fingerprint
        if not is_steady or fingerprint == self._judged:
            return False
        self._judged = fingerprint
        return True
