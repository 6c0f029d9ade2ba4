"""Why a run did not learn, from what it logged."""
