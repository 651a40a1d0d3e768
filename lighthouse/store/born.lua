-- When this Redis was first found without our data, by its own clock. It writes, so it fails on a replica.
-- KEYS: the marker. ARGV: ttl_ms
local time = redis.call('TIME')
local born = redis.call('GET', KEYS[1]) or string.format('%.0f', time[1] * 1000 + math.floor(time[2] / 1000))
redis.call('SET', KEYS[1], born, 'PX', ARGV[1])
return born
