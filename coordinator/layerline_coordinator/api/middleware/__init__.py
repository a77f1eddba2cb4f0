"""What every request passes before its route: CORS, the cross-site check, keys, tracing and admission."""
